"""Every private PyTorch name that the package uses, each with the reason why no public one will do.

When a new PyTorch breaks something, the repair belongs here. A test keeps such names out of other folders.
"""
