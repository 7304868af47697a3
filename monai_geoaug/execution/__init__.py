"""Run many registrations: with progress, across processes, and resumably."""
