"""Evaluations side by side: tables for the terminal and for papers, and a page."""
