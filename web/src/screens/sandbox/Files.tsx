// The files tab: a folder, and the beginning of one file as text.

import { ActionIcon, Anchor, Box, Breadcrumbs, Button, CloseButton, Code, FileButton } from "@mantine/core";
import { Group, Modal, Progress, Stack, Text, TextInput } from "@mantine/core";
import { Download, File as FileIcon, Folder, FolderPlus, Trash2, Upload } from "lucide-react";
import { type FormEvent, useEffect, useRef, useState } from "react";
import { Link } from "wouter";
import { type ApiError, call, download, type Feed, useFeed, withQuery } from "../../api";
import { Ago, attempt, confirm, Empty, formatBytes, formatCount, Loaded, useParam } from "../../components";
import { type Column, VirtualTable } from "../../components/VirtualTable";
import { apiOf, type TabProps } from "./sandbox";
import { joinPath, useUploads } from "./uploads";

interface Entry {
  name: string;
  isDirectory: boolean;
  size: number;
  modifiedAt?: string;
  owner: string;
  symlinkTarget?: string;
}

interface Listing {
  path: string;
  entries: Entry[];
  count: number;
}

export function FilesTab({ sandbox }: TabProps) {
  const [api, page] = [apiOf(sandbox), `/sandboxes/${sandbox.id}/files`];
  const [[asked], [shown, show]] = [useParam("path"), useParam("file")];
  const feed = useFeed<Listing>(withQuery(`${api}/folder`, { path: asked }));
  const folder = feed.data?.path ?? asked;
  const { upload, add } = useUploads(api);
  const [isNaming, setNaming] = useState(false);
  const resetChoice = useRef<() => void>(null);
  const fileOf = (name: string) => withQuery(`${api}/file`, { path: joinPath(folder, name) });

  function send(files: File[]) {
    add(folder, files, new Set(feed.data?.entries.map((entry) => entry.name)));
    resetChoice.current?.();
  }

  async function remove({ name, isDirectory }: Entry) {
    const message = <>This deletes <Code>{joinPath(folder, name)}</Code>{isDirectory && " with all that it holds"}, for good.</>;
    if (await confirm({ title: `Delete this ${isDirectory ? "folder" : "file"}?`, message, action: "Delete" })) {
      await attempt(call("DELETE", fileOf(name)));
    }
  }

  const nameOf = ({ name, isDirectory, symlinkTarget }: Entry) => {
    const Icon = isDirectory ? Folder : FileIcon;
    const query = isDirectory ? { path: joinPath(folder, name) } : { path: folder, file: name };
    return (
      <>
        <Icon size={16} color={`var(--mantine-color-${isDirectory ? "indigo-4" : "dimmed"})`} style={{ verticalAlign: -3, marginRight: 8 }} />
        <Anchor component={Link} href={withQuery(page, query)} c="var(--mantine-color-text)" title={name}>
          <bdi>{name}</bdi>
        </Anchor>
        {symlinkTarget && <Text span inherit c="dimmed"> → <bdi>{symlinkTarget}</bdi></Text>}
      </>
    );
  };
  const buttonsOf = (entry: Entry) => (
    <Group gap={2} justify="flex-end" wrap="nowrap">
      {!entry.isDirectory && (
        <ActionIcon variant="subtle" color="gray" aria-label={`Download ${entry.name}`} onClick={() => download(fileOf(entry.name))}>
          <Download size={16} />
        </ActionIcon>
      )}
      <ActionIcon variant="subtle" color="gray" aria-label={`Delete ${entry.name}`} onClick={() => remove(entry)}>
        <Trash2 size={16} />
      </ActionIcon>
    </Group>
  );
  const columns: Column<Entry>[] = [
    { key: "name", title: "Name", width: "minmax(100px, 1fr)", cell: nameOf },
    { key: "size", title: "Size", width: "76px", cell: (entry) => !entry.isDirectory && formatBytes(entry.size) },
    { key: "owner", title: "Owner", width: "90px", from: 640, cell: (entry) => entry.owner },
    { key: "changed", title: "Changed", width: "120px", from: 520, cell: (entry) => <Ago time={entry.modifiedAt} /> },
    { key: "buttons", title: "", width: "68px", cell: buttonsOf },
  ];
  const parts = folder.split("/").filter(Boolean);
  return (
    <Stack
      gap="sm"
      onDragOver={(event) => event.preventDefault()}
      onDrop={(event) => (event.preventDefault(), feed.data && send([...event.dataTransfer.files]))}
    >
      <Group justify="space-between" gap="xs">
        <Breadcrumbs separator="›" separatorMargin={8} ff="monospace" role="navigation" aria-label="Folder" style={{ flexWrap: "wrap" }}>
          {["/", ...parts].map((part, depth) => (
            <Anchor key={depth} component={Link} href={withQuery(page, { path: `/${parts.slice(0, depth).join("/")}` })} maw={220} truncate>
              {part}
            </Anchor>
          ))}
        </Breadcrumbs>
        <Group gap="xs">
          <Button variant="default" leftSection={<FolderPlus size={15} />} disabled={!feed.data} onClick={() => setNaming(true)}>
            New folder
          </Button>
          <FileButton multiple onChange={send} resetRef={resetChoice}>
            {(props) => (
              <Button {...props} leftSection={<Upload size={15} />} disabled={!feed.data}>
                Upload
              </Button>
            )}
          </FileButton>
        </Group>
      </Group>
      {upload && (
        <Group role="status" wrap="nowrap">
          <Text size="sm" truncate maw="50%">
            Uploading {upload.name}
          </Text>
          <Progress aria-label="Upload" flex={1} value={100 * upload.share} animated />
          <CloseButton aria-label="Cancel the upload" onClick={upload.cancel} />
        </Group>
      )}
      <Loaded feed={feed}>
        {({ entries, count }) => (
          <>
            {entries.length ? (
              <VirtualTable key={folder} label="Files" rows={entries} columns={columns} keyOf={(entry) => entry.name} maxHeight="max(300px, calc(100dvh - 270px))" />
            ) : (
              <Empty title="This folder is empty">Drop files here, or upload them with the button.</Empty>
            )}
            {count > entries.length && (
              <Text size="sm" c="dimmed">
                These are the first {formatCount(entries.length)} of {formatCount(count)}. Find the others in the terminal.
              </Text>
            )}
          </>
        )}
      </Loaded>
      {isNaming && <NewFolder make={(name) => call("POST", `${api}/folder`, { path: joinPath(folder, name) })} onClose={() => setNaming(false)} />}
      {shown && folder && <Beginning key={shown} name={shown} path={fileOf(shown)} onClose={() => show("")} />}
    </Stack>
  );
}

function NewFolder({ make, onClose }: { make: (name: string) => Promise<object>; onClose: () => void }) {
  const [name, setName] = useState("");

  async function submit(event: FormEvent) {
    event.preventDefault();
    if (await attempt(make(name))) onClose();
  }

  return (
    <Modal opened onClose={onClose} title={<b>New folder</b>}>
      <form onSubmit={submit}>
        <Group align="end">
          <TextInput label="Name" flex={1} data-autofocus value={name} onChange={(event) => setName(event.target.value)} />
          <Button type="submit" disabled={!name}>
            Create
          </Button>
        </Group>
      </form>
    </Modal>
  );
}

function Beginning({ name, path, onClose }: { name: string; path: string; onClose: () => void }) {
  type Content = { text: string | null; isCut: boolean };
  const [file, setFile] = useState<Feed<Content>>({ isStale: false });
  useEffect(() => {
    call<Content>("GET", path).then(
      (data) => setFile({ data, isStale: false }),
      (error: ApiError) => setFile({ error, isStale: false }),
    );
  }, [path]);
  return (
    <Modal opened onClose={onClose} size="min(1000px, 100%)" title={<bdi style={{ overflowWrap: "anywhere" }}>{name}</bdi>}>
      <Loaded feed={file}>
        {({ text, isCut }) => (
          <Stack>
            {text ? (
              <Code block mah="65dvh" tabIndex={0}>
                {text}
              </Code>
            ) : (
              <Empty title={text === null ? "This file is not text" : "This file is empty"}>{text === null && "Download it to open it."}</Empty>
            )}
            <Group justify="space-between">
              <Box c="dimmed">{text && isCut && "This is only its beginning."}</Box>
              <Button leftSection={<Download size={15} />} onClick={() => download(path)}>
                Download
              </Button>
            </Group>
          </Stack>
        )}
      </Loaded>
    </Modal>
  );
}
