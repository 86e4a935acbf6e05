# A Ray cluster of machines that you reach by SSH. Put in your addresses and user, then, from the
# project's folder:
#   cp YOUR_TOKEN_FILE join.token
#   ray up agents/ray-cluster.yaml
#   ray exec agents/ray-cluster.yaml \
#     'cloud-agents/.venv/bin/cloud-agents launch --ray-address auto --join cloud-agents/join.token'
cluster_name: cloud-agents
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
min_workers: 2
max_workers: 2

file_mounts:
  ~/cloud-agents: .
rsync_exclude: [.env, .git, .venv, runs]
setup_commands:
  - ~/cloud-agents/scripts/install
  - mkdir -p ~/.local/bin && ln -sf ~/cloud-agents/.venv/bin/ray ~/.local/bin/ray

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
