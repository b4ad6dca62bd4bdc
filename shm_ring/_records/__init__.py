"""Records: examples, their specs, how they nest, and what converts into them."""
