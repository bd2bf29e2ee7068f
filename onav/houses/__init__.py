"""Procedural houses and their episodes, written in HM3D's layout."""
