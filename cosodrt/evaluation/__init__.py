"""Scoring saliency maps against ground-truth masks, and presenting the scores as tables and curves."""
