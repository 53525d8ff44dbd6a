"""Brings a store up to date: observe, plan, embed and commit."""
