"""Output folders, the ledger of finished work, and watched processes."""
