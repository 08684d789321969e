"""The tables that users hold: in this process, split over workers, or on a server."""
