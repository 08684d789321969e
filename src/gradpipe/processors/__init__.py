"""The built-in processors. They use only what a user's own may."""
