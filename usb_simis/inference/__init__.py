"""Prediction, evaluation, clustering and export with a trained model."""
