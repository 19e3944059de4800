"""The console, in a real Chromium against the real command. A package, so that its files share fixtures."""
