"""Keeping the gradients of many tables together through processors, windows and collectives."""
