"""What every other package uses: options, records of shapes and memory, locks."""
