"""Where rows live: the store protocol, and its local, sharded and Redis kinds."""
