"""Where a table's records lie: in memory, in a file or on a device."""
