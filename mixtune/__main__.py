"""The `mixtune` command."""

import gc


def main() -> None:
    gc.disable()  # What is imported stays for good, and scanning it would be a sixth of a short command's time.
    from mixtune.cli import app

    gc.freeze()
    gc.enable()
    app.main()


if __name__ == "__main__":
    main()
