"""Measurements of methods: their time, their memory and what they do to a model."""
