"""Plumbing: files, trees, settings, and every use of torch's private interfaces."""
