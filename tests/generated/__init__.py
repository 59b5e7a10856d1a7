"""Generates training scripts from seeds, and checks that interruptions change nothing that they compute."""
