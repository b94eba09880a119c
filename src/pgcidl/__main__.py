from pgcidl.cli.app import command_line

if __name__ == "__main__":
    command_line()
