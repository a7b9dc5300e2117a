"""Field markers, and the classes that check them."""
