from bigkrr.cli import main

if __name__ == "__main__":  # Worker processes import this module too.
    main(prog_name="bigkrr")
