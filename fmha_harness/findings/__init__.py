"""From a run's failures to its distinct faults."""
