# Runs `tensorhold` with the secrets that libpq and the S3 client take from the environment.
set -eu
PGPASSWORD=$(cat /secrets/postgres/secret)
AWS_SECRET_ACCESS_KEY=$(cat /secrets/s3/secret)
export PGPASSWORD AWS_SECRET_ACCESS_KEY
exec tensorhold "$@"
