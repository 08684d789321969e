"""Small things that every other folder needs: argument checks, settings and signals."""
