"""The `mixtune` command."""

from mixtune.imports import heavy_imports


def main() -> None:
    with heavy_imports():
        from mixtune.cli import app
    app.main()


if __name__ == "__main__":
    main()
