"""Half kernels: a backward pass whose products run in half precision, as on an accelerator.

Start at `half_products.py`. `scaling.py` fits their operands into float16.
"""
