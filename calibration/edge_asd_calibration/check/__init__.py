"""Installation checks of the microphones, model, bank, state directory and broker."""
