"""Multi-atlas label fusion: labels carried from a few scans to the rest of their cohort."""
