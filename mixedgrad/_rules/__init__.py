"""The registry of ops, and the parts that its entries are made of."""
