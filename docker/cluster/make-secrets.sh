# Puts a random `secret` in each of these folders that has none.
set -eu
for folder; do
  if [ ! -s "$folder/secret" ]; then
    python3 -c 'import secrets; print(secrets.token_hex(32))' >"$folder/new"
    # Its readers are different users. Who gets the volume decides who can read it.
    chmod 644 "$folder/new"
    sync "$folder/new"
    mv "$folder/new" "$folder/secret"
    sync "$folder"
  fi
done
