"""All of the Keras front end that is the same on every back end. It imports none of them."""
