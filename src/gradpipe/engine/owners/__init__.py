"""Which optimizer made the state that a table holds, and what another one may do with it."""
