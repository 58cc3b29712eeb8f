"""`shard_state`: each replica keeps and updates only its share of the slots and master weights.

Start at `shards.py`. The inner optimizer is built on views of each weight's share, so it knows of
no sharding. `sharded_update.py` clips and gathers, and `whole_state.py` joins the shares to save.
"""
