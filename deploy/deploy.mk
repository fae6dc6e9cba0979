.PHONY: test-deploy

# Fetches kube-apiserver, etcd, kubectl, Helm, Compose and actionlint on first use. Needs haproxy.
test-deploy:
	cargo build --locked
	tools=$$(scripts/tools.sh) && deploy_tools=$$(scripts/tools.sh scripts/deploy/conda-packages.txt) && \
	    PYTHONPATH=scripts "$$tools/python" -B scripts/deploy/run.py \
	    "$(TARGET)/debug/leasepool" "$$deploy_tools"
