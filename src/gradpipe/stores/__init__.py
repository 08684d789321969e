"""Where rows live: the store protocol, its three kinds, and the parts of the local one."""
