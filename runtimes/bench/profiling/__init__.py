"""Time by PyTorch module. A target's `profiler` names one of the `profile_modules` functions here."""
