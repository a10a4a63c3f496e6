# Runs SeaweedFS with one key and one bucket.
set -eu
AWS_SECRET_ACCESS_KEY=$(cat /secrets/s3/secret)
export AWS_ACCESS_KEY_ID=tensorhold AWS_SECRET_ACCESS_KEY
# It would set aside seven volumes at a time, and a small disk would have none left for the bucket.
export WEED_MASTER_VOLUME_GROWTH_COPY_1=1

# Its shell exits with 0 even when a command fails.
ask() { echo "$1" | weed shell -master=127.0.0.1:9333 -filer=127.0.0.1:8888 2>/dev/null; }
{
  until ask s3.bucket.list | grep -qw tensorhold; do
    sleep 1
    ask 's3.bucket.create -name tensorhold' >/dev/null || true
  done
  touch /tmp/has-bucket
} &

# The master, the filer and the volume server ask for no key, so they stay on the container's loopback.
# Space is reclaimed by copying a volume, so volumes are small, and there are as many as the disk holds.
exec weed -logtostderr=true server -dir=/data -ip=127.0.0.1 \
  -s3 -s3.ip.bind=0.0.0.0 -s3.iam=false -s3.port.iceberg=0 \
  -master.volumeSizeLimitMB=1024 -volume.max=0 -volume.preStopSeconds=0
