"""The path of each part of a tree, and the rules that choose parts by it."""
