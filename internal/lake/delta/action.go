package delta

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
)

// action is a line of a log entry or a row of a checkpoint. One field is set.
type action struct {
	CommitInfo any       `json:"commitInfo,omitempty" parquet:"-"`
	Txn        *txn      `json:"txn,omitempty" parquet:"txn,optional"`
	Protocol   *protocol `json:"protocol,omitempty" parquet:"protocol,optional"`
	Metadata   *metadata `json:"metaData,omitempty" parquet:"metaData,optional"`
	Add        *add      `json:"add,omitempty" parquet:"add,optional"`
	Remove     *remove   `json:"remove,omitempty" parquet:"remove,optional"`
	Changes    *changes  `json:"cdc,omitempty" parquet:"-"`
}

type commitInfo struct {
	ID         string            `json:"txnId"`
	Timestamp  int64             `json:"timestamp"`
	Operation  string            `json:"operation"`
	Parameters map[string]string `json:"operationParameters"`
	Engine     string            `json:"engineInfo"`
}

type txn struct {
	AppID   string `json:"appId" parquet:"appId"`
	Version int64  `json:"version" parquet:"version"`
	// LastUpdated is unset in ours, so that no engine lets it expire.
	LastUpdated *int64 `json:"lastUpdated,omitempty" parquet:"lastUpdated,optional"`
}

type protocol struct {
	Reader         int32    `json:"minReaderVersion" parquet:"minReaderVersion"`
	Writer         int32    `json:"minWriterVersion" parquet:"minWriterVersion"`
	ReaderFeatures []string `json:"readerFeatures,omitzero" parquet:"readerFeatures,optional,list"`
	WriterFeatures []string `json:"writerFeatures,omitzero" parquet:"writerFeatures,optional,list"`
}

type metadata struct {
	ID          string            `json:"id" parquet:"id"`
	Name        string            `json:"name,omitempty" parquet:"name,optional"`
	Description string            `json:"description,omitempty" parquet:"description,optional"`
	Format      fileFormat        `json:"format" parquet:"format"`
	Schema      string            `json:"schemaString" parquet:"schemaString"`
	Partitions  []string          `json:"partitionColumns" parquet:"partitionColumns,list"`
	Created     int64             `json:"createdTime,omitempty" parquet:"createdTime,optional"`
	Properties  map[string]string `json:"configuration" parquet:"configuration"`
}

type fileFormat struct {
	Provider string            `json:"provider" parquet:"provider"`
	Options  map[string]string `json:"options" parquet:"options"`
}

type add struct {
	URI        string            `json:"path" parquet:"path"`
	Partition  map[string]string `json:"partitionValues" parquet:"partitionValues"`
	Size       int64             `json:"size" parquet:"size"`
	Modified   int64             `json:"modificationTime" parquet:"modificationTime"`
	DataChange bool              `json:"dataChange" parquet:"dataChange"`
	Stats      string            `json:"stats,omitempty" parquet:"stats,optional"`
	Tags       map[string]string `json:"tags,omitempty" parquet:"tags,optional"`
	Vector     *vector           `json:"deletionVector,omitempty" parquet:"deletionVector,optional"`
}

type remove struct {
	URI        string            `json:"path" parquet:"path"`
	Deleted    int64             `json:"deletionTimestamp" parquet:"deletionTimestamp,optional"`
	DataChange bool              `json:"dataChange" parquet:"dataChange"`
	Extended   bool              `json:"extendedFileMetadata,omitempty" parquet:"-"`
	Partition  map[string]string `json:"partitionValues,omitzero" parquet:"-"`
	Size       int64             `json:"size,omitempty" parquet:"size,optional"`
	Vector     *vector           `json:"deletionVector,omitempty" parquet:"deletionVector,optional"`
}

type changes struct {
	URI        string            `json:"path"`
	Partition  map[string]string `json:"partitionValues"`
	Size       int64             `json:"size"`
	DataChange bool              `json:"dataChange"`
}

func encodeEntry(actions []action) ([]byte, error) {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	for i := range actions {
		if err := encoder.Encode(&actions[i]); err != nil {
			return nil, err
		}
	}
	return out.Bytes(), nil
}

func decodeEntry(data []byte) (actions []action, err error) {
	for decoder := json.NewDecoder(bytes.NewReader(data)); ; {
		var a action
		switch err := decoder.Decode(&a); {
		case err == nil:
			actions = append(actions, a)
		case !errors.Is(err, io.EOF):
			return nil, err
		case len(actions) == 0:
			return nil, errors.New("it is empty")
		default:
			return actions, nil
		}
	}
}
