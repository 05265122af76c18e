"""What every layer uses: settings, errors, logging, types, forks, signals and raw memory."""
