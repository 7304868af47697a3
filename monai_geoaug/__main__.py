import sys

from monai_geoaug.cli import main

if __name__ == "__main__":
    sys.exit(main())
