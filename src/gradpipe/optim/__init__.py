"""From gradients of rows to new rows: formulas, merged gradients and the plan of one update."""
