"""`benchmark`: simulate several methods over seeds and orders, and compare them."""
