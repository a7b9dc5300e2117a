"""One flat vector for the arrays of a mixed tree."""
