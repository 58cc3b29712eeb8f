"""Having a graph's backward pass compute activations again, instead of keeping them."""
