from tallystick.cli.main import main

main()
