"""The code that opens what earlier releases saved."""
