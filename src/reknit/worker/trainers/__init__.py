"""What the adapters for trainers share. It knows no trainer's library."""
