"""The place for what one library alone needs, such as a trainer: a small file for each, on its public hooks.

A library that calls the model and steps an optimizer needs none. Hugging Face's Trainer and accelerate do just that.
"""
