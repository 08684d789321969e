"""Which ids have a row: the index that finds them, and the policies that admit and evict them."""
