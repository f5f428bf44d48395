// Uploading files one after the other. The browser streams each from the disk.

import { useRef, useState } from "react";
import { ApiError, withQuery } from "../../api";
import { sessionToken } from "../../api/session";
import { attempt, confirm } from "../../components";

export interface Upload {
  name: string;
  share: number;
  cancel: () => void;
}

export const joinPath = (folder: string, name: string) => `${folder.replace(/\/$/, "")}/${name}`;

/** Not with fetch, which reports no progress. Resolves to whether the file has arrived. */
function send(url: string, file: File, report: (upload: Upload) => void): Promise<boolean> {
  const request = new XMLHttpRequest();
  const progress = (share: number) => report({ name: file.name, share, cancel: () => request.abort() });
  return new Promise((resolve, reject) => {
    request.open("PUT", url);
    request.setRequestHeader("Authorization", `Bearer ${sessionToken()}`);
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => progress(total ? loaded / total : 1);
    request.onabort = () => resolve(false);
    request.onloadend = () => {
      const { code = "unavailable", message = "the upload broke off" } = request.response?.error ?? {};
      if (request.status === 200) resolve(true);
      else reject(new ApiError(request.status, code, `${file.name}: ${message}`));
    };
    progress(0);
    request.send(file);
  });
}

export function useUploads(api: string) {
  const [upload, setUpload] = useState<Upload>();
  const queue = useRef(Promise.resolve());

  async function sendOne(path: string, file: File, replace: boolean) {
    const message = "The sandbox has a file of this name. Its content is lost.";
    if (replace && !(await confirm({ title: `Replace ${file.name}?`, message, action: "Replace" }))) return;
    try {
      await send(withQuery(`${api}/file`, { path, replace: replace ? 1 : null }), file, setUpload);
    } catch (error) {
      if (replace || (error as ApiError).code !== "conflict") throw error;
      await sendOne(path, file, true);
    } finally {
      setUpload(undefined);
    }
  }

  /** `taken` are the names that the folder is known to have. */
  function add(folder: string, files: File[], taken: Set<string>) {
    for (const file of files) {
      const work = () => sendOne(joinPath(folder, file.name), file, taken.has(file.name));
      queue.current = queue.current.then(() => attempt(work));
    }
  }

  return { upload, add };
}
