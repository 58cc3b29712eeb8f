"""LoRA that takes full effect in half precision, and `merge_lora`.

Start at `adapted_calls.py`. It works on the layers and not on a traced step, so a direct call,
`generate` and `export` compute what was trained.
"""
