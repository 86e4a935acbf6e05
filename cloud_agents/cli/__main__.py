from cloud_agents.cli import main

main()
